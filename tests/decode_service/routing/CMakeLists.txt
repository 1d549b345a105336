kvrelay_test(routing DEPS kvrelay_routing)
