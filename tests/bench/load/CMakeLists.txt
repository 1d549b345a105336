kvrelay_test(load DEPS kvrelay_load)
