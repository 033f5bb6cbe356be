<!-- `hadoop fs` does not start without this file. The gateway needs no setting. -->
<configuration/>
