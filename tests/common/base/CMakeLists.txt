kvrelay_test(base DEPS kvrelay_base)
