"""Images, video and audio, from a caller's files to the arrays that encoders read. No torch."""
