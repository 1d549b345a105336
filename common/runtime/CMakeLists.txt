kvrelay_library(runtime SUBFOLDERS speculation DEPS kvrelay_kv kvrelay_model)
