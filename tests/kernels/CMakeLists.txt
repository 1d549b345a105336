# scripts/test-neon builds these files too, with nothing but GoogleTest and kernels/.
# The contract suite runs for whichever back ends its program supplies: tests/cuda has the others.
add_library(kernel_contract OBJECT attention_test.cc backend_fixture.cc dense_ops_test.cc
                                   experts_test.cc kv_store_test.cc pool_memory_test.cc
                                   quantized_test.cc recurrence_test.cc recurrent_layer.cc
                                   shared_prefix_test.cc tree_attention_test.cc)
kvrelay_unite(kernel_contract)
target_link_libraries(kernel_contract PUBLIC kvrelay_cpu GTest::gtest)
target_compile_options(kernel_contract PRIVATE -O0)

kvrelay_test(kernels
  SOURCES affinity_test.cc calibrated_int4_test.cc cpu_test.cc dtype_test.cc equal_bits_test.cc
          host_backends.cc host_sampler_test.cc quantize_test.cc thread_pool_test.cc topology_test.cc
          weight_arena_test.cc
  DEPS kernel_contract)
