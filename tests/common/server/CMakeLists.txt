kvrelay_test(server DEPS kvrelay_server)
