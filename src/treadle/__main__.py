from treadle.cli.main import main
from treadle.core.heartbeat import start_heartbeat

start_heartbeat()
main()
