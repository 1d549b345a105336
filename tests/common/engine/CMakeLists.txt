kvrelay_test(engine SOURCES engine_test.cc sampler_test.cc scheduler_test.cc DEPS kvrelay_engine)
