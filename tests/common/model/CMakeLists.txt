kvrelay_test(model
  SOURCES config_test.cc decoder_test.cc load_test.cc quantized_load_test.cc
          offload_test.cc safetensors_test.cc split_test.cc torch_file_test.cc
  DEPS kvrelay_cpu kvrelay_test_checkpoints)

add_subdirectory(hub)
