kvrelay_library(model
  SOURCES architectures.cc batch.cc bus_errors.cc checkpoint.cc config.cc decoder.cc fingerprint.cc
          layer_runner.cc load.cc mapped_file.cc model.cc offload_folder.cc rope.cc safetensors.cc
          settings.cc split.cc split_kv_store.cc weight_cache.cc weights.cc weights_files.cc
          torch/pickle.cc torch/torch_file.cc torch/zip.cc
  DEPS kvrelay_base kvrelay_kernels absl::function_ref)
target_link_libraries(kvrelay_model PRIVATE absl::cleanup OpenSSL::Crypto PkgConfig::xxhash)

add_subdirectory(hub)
