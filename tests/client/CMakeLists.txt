kvrelay_test(client DEPS kvrelay_client)
