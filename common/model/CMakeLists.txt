kvrelay_library(model SOURCES batch.cc DEPS kvrelay_base kvrelay_kernels absl::function_ref)

add_subdirectory(hub)
