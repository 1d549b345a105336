kvrelay_library(server DEPS kvrelay_net Boost::headers)
