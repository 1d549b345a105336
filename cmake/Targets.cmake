# The three kinds of target. Each takes SOURCES and DEPS.

# A static library `kvrelay_<name>`. Includes are spelled from the root of the repository.
function(kvrelay_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(kvrelay_${name} STATIC ${ARG_SOURCES})
  target_include_directories(kvrelay_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(kvrelay_${name} PUBLIC ${ARG_DEPS})
endfunction()

# A program in build/bin.
function(kvrelay_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

# A GoogleTest program `<name>_test` in build/test-bin, whose cases carry the CTest label `name`.
# A PREFIX tells them from another program's cases of the same names, and a FILTER picks some.
function(kvrelay_test name)
  cmake_parse_arguments(ARG "" "PREFIX;FILTER" "SOURCES;DEPS" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${ARG_DEPS} kvrelay_test_support GTest::gmock_main)
  # Test bodies take far longer to optimise than to run.
  target_compile_options(${name}_test PRIVATE -O0)
  set_target_properties(${name}_test PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       TEST_PREFIX "${ARG_PREFIX}" TEST_FILTER "${ARG_FILTER}"
                       PROPERTIES LABELS ${name})
endfunction()
