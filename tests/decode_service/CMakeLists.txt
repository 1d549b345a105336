kvrelay_test(sessions SOURCES random_test.cc session_rig.cc sessions_test.cc DEPS kvrelay_sessions)
