# The kinds of target. A folder is one target. Unless its CMakeLists.txt lists SOURCES, it takes all
# of the folder's, so that a new file needs no entry.
#
# The sources of a folder are compiled as one unit, because parsing the headers of gRPC, protobuf
# and the standard library takes far longer than compiling our own code. Names in anonymous
# namespaces must therefore differ within a folder. KVRELAY_UNITY=OFF compiles file by file.

# Sets `result` to the sources in this folder and in the subfolders that follow, less those that
# hold a main().
function(kvrelay_glob result)
  list(TRANSFORM ARGN APPEND /*.cc OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS *.cc ${patterns})
  list(FILTER sources EXCLUDE REGEX "[/_]main\\.cc$")
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Compiles the sources of `target` as one unit for each folder. CMake leaves out any source that has
# compile options of its own.
function(kvrelay_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KVRELAY_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# A static library `kvrelay_<name>` of this folder and its SUBFOLDERS, or else of the given SOURCES.
# Includes are spelled from the root of the repository.
function(kvrelay_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;SUBFOLDERS;DEPS" ${ARGN})
  if(NOT ARG_SOURCES)
    kvrelay_glob(ARG_SOURCES ${ARG_SUBFOLDERS})
  endif()
  add_library(kvrelay_${name} STATIC ${ARG_SOURCES})
  kvrelay_unite(kvrelay_${name})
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

# A GoogleTest program `<name>_test` in build/test-bin, of this folder and its SUBFOLDERS, or else of
# the given SOURCES. Its cases carry the CTest label `name`. A PREFIX tells them from another
# program's cases of the same names, and a FILTER picks some.
function(kvrelay_test name)
  cmake_parse_arguments(ARG "" "PREFIX;FILTER" "SOURCES;SUBFOLDERS;DEPS" ${ARGN})
  if(NOT ARG_SOURCES)
    kvrelay_glob(ARG_SOURCES ${ARG_SUBFOLDERS})
  endif()
  add_executable(${name}_test ${ARG_SOURCES})
  kvrelay_unite(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${ARG_DEPS} kvrelay_test_support GTest::gmock_main)
  # Test bodies take far longer to optimise than to run.
  target_compile_options(${name}_test PRIVATE -O0)
  set_target_properties(${name}_test PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       TEST_PREFIX "${ARG_PREFIX}" TEST_FILTER "${ARG_FILTER}"
                       PROPERTIES LABELS ${name})
endfunction()
