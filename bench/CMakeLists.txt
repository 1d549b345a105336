# Its user links the CUDA back end, because tests/cuda substitutes the emulated one.
kvrelay_library(bench SOURCES engine_run.cc gpu_rates.cc random_model.cc work.cc DEPS kvrelay_engine)
kvrelay_program(kvrelay-bench SOURCES bench_main.cc DEPS kvrelay_bench kvrelay_worker)

kvrelay_library(bench_workers SOURCES workers.cc DEPS kvrelay_command kvrelay_worker)
kvrelay_program(kvrelay-transfer-bench
  SOURCES page_fetcher.cc transfer_main.cc transfer_sockets.cc
  DEPS kvrelay_bench_workers kvrelay_decode_service)
kvrelay_program(kvrelay-session-bench SOURCES sessions_main.cc DEPS kvrelay_bench_workers)
foreach(program transfer session)
  add_dependencies(kvrelay-${program}-bench kvrelay-decode kvrelay-prefill)
endforeach()

kvrelay_program(kvrelay-quality SOURCES quality_main.cc quality.cc DEPS kvrelay_worker)

kvrelay_program(kvrelay-kernel-bench SOURCES kernels_main.cc
  DEPS kvrelay_cpu kvrelay_model benchmark::benchmark)

add_subdirectory(load)
