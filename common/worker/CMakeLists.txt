kvrelay_library(worker
  DEPS kvrelay_cpu kvrelay_cuda kvrelay_hub kvrelay_transfer CLI11::CLI11 PkgConfig::prometheus)
