kvrelay_library(transfer
  SOURCES grpc_transport.cc protocol.cc receiver.cc sender.cc
  DEPS kvrelay_engine kvrelay_rpc PkgConfig::xxhash)
