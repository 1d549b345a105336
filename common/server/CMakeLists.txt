kvrelay_library(server DEPS kvrelay_net Boost::headers ${GRPC_REFLECTION})
