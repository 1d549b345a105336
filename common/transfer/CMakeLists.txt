kvrelay_library(transfer
  SOURCES grpc_codec.cc grpc_transport.cc protocol.cc receiver.cc sender.cc staging.cc
  DEPS kvrelay_engine kvrelay_rpc)
