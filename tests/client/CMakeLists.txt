kvrelay_test(client
  SOURCES client_test.cc command_test.cc fake_worker.cc session_command_test.cc up_test.cc
  DEPS kvrelay_client)
add_dependencies(client_test kvrelay kvrelay-decode kvrelay-prefill)
