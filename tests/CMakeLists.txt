kvrelay_library(test_support SOURCES support/child.cc support/files.cc DEPS kvrelay_base GTest::gmock)
target_compile_definitions(kvrelay_test_support PRIVATE
                           KVRELAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           KVRELAY_BINARY_DIR="${PROJECT_BINARY_DIR}")

if(KVRELAY_FUZZ)
  add_subdirectory(fuzz)
  return()
endif()

kvrelay_library(test_checkpoints
  SOURCES support/checkpoint_copy.cc support/expected_logits.cc
  DEPS kvrelay_model kvrelay_test_support)

add_subdirectory(kernels)
foreach(folder base text format hub model kv engine server transfer)
  add_subdirectory(common/${folder})
endforeach()
add_subdirectory(decode_service/sessions)
add_subdirectory(bench)
add_subdirectory(client)
add_subdirectory(end_to_end)
add_subdirectory(fuzz)
add_subdirectory(growth)
if(KVRELAY_HAS_CUDA)
  add_subdirectory(cuda)
endif()
