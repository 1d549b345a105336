# scripts/test-neon builds these files too, with nothing but GoogleTest and kernels/.
kvrelay_test(kernels
  SOURCES attention_test.cc backend_fixture.cc cpu_test.cc dense_ops_test.cc dtype_test.cc
          shared_prefix_test.cc
          quantized_test.cc
  DEPS kvrelay_cpu)
