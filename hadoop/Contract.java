import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.contract.*;
import org.junit.jupiter.api.Nested;

/** Hadoop's own contract tests, unchanged, on the gateway that the property `gateway` names. */
class Contract {
  static class Gateway extends AbstractBondedFSContract {
    Gateway(Configuration conf) {
      super(conf);
      conf.set(getConfKey("test.fs.webhdfs"), System.getProperty("gateway"));
      conf.setInt(getConfKey(ContractOptions.TEST_RANDOM_SEEK_COUNT), 100);
      conf.setBoolean(getConfKey(ContractOptions.REJECTS_SEEK_PAST_EOF), false);
      for (String feature : new String[] {
        ContractOptions.CREATE_VISIBILITY_DELAYED,
        ContractOptions.IS_CASE_SENSITIVE,
        ContractOptions.RENAME_RETURNS_FALSE_IF_DEST_EXISTS,
        ContractOptions.RENAME_RETURNS_FALSE_IF_SOURCE_MISSING,
        ContractOptions.SUPPORTS_ATOMIC_DIRECTORY_DELETE,
        ContractOptions.SUPPORTS_ATOMIC_RENAME,
        ContractOptions.SUPPORTS_AVAILABLE_ON_CLOSED_FILE,
        ContractOptions.SUPPORTS_GETFILESTATUS,
        ContractOptions.SUPPORTS_POSITIONED_READABLE,
        ContractOptions.SUPPORTS_SEEK,
        ContractOptions.SUPPORTS_SEEK_ON_CLOSED_FILE,
        ContractOptions.SUPPORTS_STRICT_EXCEPTIONS,
      }) {
        conf.setBoolean(getConfKey(feature), true);
      }
    }

    @Override
    public String getScheme() { return "webhdfs"; }
  }

  @Nested
  class Open extends AbstractContractOpenTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }

  @Nested
  class Seek extends AbstractContractSeekTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }

  @Nested
  class Create extends AbstractContractCreateTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }

  @Nested
  class Mkdir extends AbstractContractMkdirTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }

  @Nested
  class Rename extends AbstractContractRenameTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }

  @Nested
  class Delete extends AbstractContractDeleteTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }

  @Nested
  class GetFileStatus extends AbstractContractGetFileStatusTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }

  @Nested
  class ContentSummary extends AbstractContractContentSummaryTest {
    protected AbstractFSContract createContract(Configuration conf) { return new Gateway(conf); }
  }
}
