kvrelay_test(model
  SOURCES checkpoint_copy.cc config_test.cc decoder_test.cc expected_logits.cc load_test.cc
          safetensors_test.cc
  DEPS kvrelay_cpu kvrelay_model)

add_subdirectory(hub)
