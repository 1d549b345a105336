kvrelay_test(state SOURCES state_test.cc DEPS kvrelay_state)
