kvrelay_library(transfer
  SOURCES grpc_codec.cc grpc_transport.cc link_hub.cc link_receiver.cc link_sender.cc link_table.cc
          link_thread.cc protocol.cc receiver.cc sender.cc staging.cc
  DEPS kvrelay_engine kvrelay_rpc)
