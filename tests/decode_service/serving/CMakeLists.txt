kvrelay_test(serving DEPS kvrelay_cpu kvrelay_serving)
