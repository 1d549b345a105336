kvrelay_library(test_support SOURCES support/files.cc DEPS kvrelay_base GTest::gmock)
target_compile_definitions(kvrelay_test_support PRIVATE
                           KVRELAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           KVRELAY_BINARY_DIR="${PROJECT_BINARY_DIR}")

if(KVRELAY_FUZZ)
  add_subdirectory(fuzz)
  return()
endif()

kvrelay_library(test_gguf SOURCES support/gguf_file.cc DEPS kvrelay_format kvrelay_test_support)
kvrelay_library(test_checkpoints
  SOURCES support/checkpoint_copy.cc support/expected_logits.cc
  DEPS kvrelay_runtime kvrelay_test_support)

# Every folder with C++ tests. deploy/consumer is a project of its own.
file(GLOB_RECURSE lists RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS */CMakeLists.txt)
list(FILTER lists EXCLUDE REGEX "^(CMakeLists|deploy/)")
if(NOT KVRELAY_HAS_CUDA)
  list(FILTER lists EXCLUDE REGEX "^cuda/")
endif()
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
