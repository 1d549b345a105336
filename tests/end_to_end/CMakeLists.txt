kvrelay_test(end_to_end
  SOURCES probed_model.cc requests.cc workers.cc loopback.cc
          bench_test.cc cache_test.cc checkpoint_test.cc embeddings_test.cc exactness_test.cc
          fleet_test.cc handoff_test.cc http_test.cc interaction_test.cc mismatch_test.cc
          process_test.cc reflection_test.cc resume_test.cc sampling_test.cc session_test.cc
          speculation_test.cc state_file_test.cc text_test.cc window_test.cc wire_test.cc
  DEPS kvrelay_client kvrelay_decode_service kvrelay_prefill_service kvrelay_test_checkpoints)
add_dependencies(end_to_end_test kvrelay-bench kvrelay-decode kvrelay-prefill kvrelay-transfer-bench)
