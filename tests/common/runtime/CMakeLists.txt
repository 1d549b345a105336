kvrelay_test(runtime DEPS kvrelay_cpu kvrelay_runtime)
