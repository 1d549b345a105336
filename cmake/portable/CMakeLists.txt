# Two programs that only `scripts/package portable` builds, into the folder portable/.
#
# Four of the installed programs each hold all of the GPU kernels, and a wheel can neither compress
# across files nor hold links. So `multicall` is those four in one file, and a copy of `alias`
# stands in for each but `kvrelay`.

add_subdirectory(multicall)
add_executable(alias EXCLUDE_FROM_ALL alias_main.cc)
set_target_properties(multicall alias PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/portable SKIP_BUILD_RPATH ON)
