kvrelay_library(worker
  DEPS kvrelay_cpu kvrelay_cuda kvrelay_flags kvrelay_hub kvrelay_model kvrelay_runtime kvrelay_server
       kvrelay_text kvrelay_transfer PkgConfig::prometheus PkgConfig::zmq)
