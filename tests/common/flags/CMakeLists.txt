kvrelay_test(flags DEPS kvrelay_flags)
