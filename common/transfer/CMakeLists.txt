kvrelay_library(transfer SUBFOLDERS nccl DEPS kvrelay_engine kvrelay_server)
