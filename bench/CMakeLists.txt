kvrelay_program(kvrelay-bench SOURCES bench_main.cc engine_run.cc work.cc DEPS kvrelay_worker)
