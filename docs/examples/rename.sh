# Reads and writes one JSON object a line.
exec sed 's/"item":/"product":/'
