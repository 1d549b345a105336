kvrelay_library(engine
  SOURCES choice_writer.cc engine.cc generator.cc kv_export.cc sampler.cc scheduler.cc validate.cc
  DEPS kvrelay_kv kvrelay_model kvrelay_text)
