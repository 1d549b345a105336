add_executable(growth EXCLUDE_FROM_ALL growth_main.cc ../decode_service/sessions/session_rig.cc)
target_link_libraries(growth PRIVATE kvrelay_decode_service kvrelay_test_support)
set_target_properties(growth PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
