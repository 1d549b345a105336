kvrelay_library(engine DEPS kvrelay_kv kvrelay_runtime)
