kvrelay_test(load SOURCES trace_test.cc DEPS kvrelay_load)
