kvrelay_library(state
  SOURCES manifest.cc relayout.cc state_file_reader.cc state_file_writer.cc tensor_file.cc
  DEPS kvrelay_kv kvrelay_model)
target_link_libraries(kvrelay_state PRIVATE PkgConfig::xxhash)
