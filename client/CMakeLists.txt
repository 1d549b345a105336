kvrelay_library(client DEPS kvrelay_net)
add_subdirectory(command)
