kvrelay_library(flags DEPS kvrelay_base)
target_link_libraries(kvrelay_flags PRIVATE CLI11::CLI11)
# CLI11 runs once, at start-up, and takes far longer to optimise than to run.
target_compile_options(kvrelay_flags PRIVATE -O0)
