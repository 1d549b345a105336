kvrelay_test(client DEPS kvrelay_client)
add_dependencies(client_test kvrelay kvrelay-decode kvrelay-prefill)
