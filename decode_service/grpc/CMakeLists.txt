kvrelay_library(grpc_api DEPS kvrelay_migration kvrelay_routing kvrelay_server kvrelay_serving
                              kvrelay_worker)
