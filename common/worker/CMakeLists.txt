kvrelay_library(worker
  SOURCES devices.cc draft_model.cc flags.cc links.cc memory.cc metrics.cc options.cc placement.cc
          routes.cc run.cc security.cc worker.cc
  DEPS kvrelay_cpu kvrelay_cuda kvrelay_hub kvrelay_transfer CLI11::CLI11 PkgConfig::prometheus)
