kvrelay_program(kvrelay-bench SOURCES bench_main.cc engine_run.cc work.cc DEPS kvrelay_worker)

kvrelay_program(kvrelay-transfer-bench
  SOURCES transfer_main.cc transfer_sockets.cc transfer_workers.cc
          ../client/command/worker_process.cc
  DEPS kvrelay_client kvrelay_decode_service)
add_dependencies(kvrelay-transfer-bench kvrelay-decode kvrelay-prefill)

kvrelay_program(kvrelay-quality SOURCES quality_main.cc quality.cc DEPS kvrelay_worker)

kvrelay_program(kvrelay-kernel-bench SOURCES kernels_main.cc
  DEPS kvrelay_cpu kvrelay_engine benchmark::benchmark)
