kvrelay_test(chat DEPS kvrelay_chat)
