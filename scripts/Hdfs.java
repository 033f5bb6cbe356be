// What `scripts/hdfs serve` runs. Arguments: DIR HOST:PORT [KEY=VALUE]...

import java.io.File;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.server.datanode.DataNode;
import org.apache.hadoop.hdfs.server.namenode.NameNode;
import org.apache.hadoop.metrics2.lib.DefaultMetricsSystem;

public class Hdfs {
  public static void main(String[] args) throws Exception {
    DefaultMetricsSystem.setMiniClusterMode(true); // lets two nodes share a JVM
    File names = new File(args[0], "names").getAbsoluteFile();
    File blocks = new File(args[0], "blocks").getAbsoluteFile();

    String host = args[1].substring(0, args[1].lastIndexOf(':'));

    HdfsConfiguration conf = new HdfsConfiguration();
    conf.set("fs.defaultFS", "hdfs://" + args[1]);
    conf.set("dfs.namenode.name.dir", names.toURI().toString());
    conf.set("dfs.datanode.data.dir", blocks.toURI().toString());
    conf.set("dfs.replication", "1");
    conf.set("dfs.namenode.safemode.extension", "0");
    conf.set("dfs.datanode.hostname", host);
    conf.set("dfs.namenode.datanode.registration.ip-hostname-check", "false");
    // Left alone, these listen on every address.
    conf.set("dfs.namenode.http-address", "127.0.0.1:0");
    conf.set("dfs.datanode.address", host + ":0");
    conf.set("dfs.datanode.http.address", "127.0.0.1:0");
    conf.set("dfs.datanode.ipc.address", "127.0.0.1:0");
    for (int at = 2; at < args.length; at++) {
      String[] setting = args[at].split("=", 2);
      conf.set(setting[0], setting[1]);
    }

    try {
      if (!names.exists()) {
        NameNode.format(new HdfsConfiguration(conf));
      }
      NameNode namenode = NameNode.createNameNode(new String[0], new HdfsConfiguration(conf));
      DataNode.createDataNode(new String[0], new HdfsConfiguration(conf));
      while (namenode.isInSafeMode() || namenode.getNamesystem().getCapacityRemaining() == 0) {
        Thread.sleep(50);
      }
      System.out.println("ready");
      namenode.join();
    } catch (Exception failure) {
      // The threads that did start would keep the JVM alive.
      failure.printStackTrace();
      System.exit(1);
    }
  }
}
