kvrelay_library(worker
  SOURCES devices.cc flags.cc metrics.cc options.cc run.cc worker.cc
  DEPS kvrelay_cpu kvrelay_cuda kvrelay_engine kvrelay_hub kvrelay_rpc CLI11::CLI11 PkgConfig::prometheus)
