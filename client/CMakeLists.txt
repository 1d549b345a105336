kvrelay_library(client SOURCES client.cc DEPS kvrelay_base kvrelay_proto)
