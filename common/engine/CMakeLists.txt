kvrelay_library(engine
  SOURCES choice_writer.cc edit_plan.cc engine.cc fair_order.cc generation.cc generator.cc
          job_quota.cc kv_export.cc pass_runner.cc kv_memory_manager.cc reservation.cc rope_factors.cc
          scheduler.cc session_kv.cc validate.cc
          speculation/draft_tree.cc speculation/look_up.cc speculation/model_drafter.cc
          speculation/speculator.cc speculation/step_costs.cc
  DEPS kvrelay_kv kvrelay_model kvrelay_text)
