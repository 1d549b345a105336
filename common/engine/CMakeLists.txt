kvrelay_library(engine
  SOURCES choice_writer.cc edit_plan.cc engine.cc generation.cc generator.cc kv_export.cc
          reservation.cc scheduler.cc shelf.cc validate.cc
  DEPS kvrelay_kv kvrelay_model kvrelay_text)
